"""Record a function of tensors once, and run the recording many times. Nothing here knows of Pyro programs."""
