"""`doctor`: what is wrong with this machine or a bundle on it, and how to put it right."""
