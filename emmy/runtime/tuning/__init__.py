"""`emmy.autotune`: compiling the candidates, trying them on copies, and keeping the winners."""
