"""From groups of statements to source text. `module.write` is the way in."""
