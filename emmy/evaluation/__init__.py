"""`emmy eval`: what an accumulation mode does to a language model's answers."""
