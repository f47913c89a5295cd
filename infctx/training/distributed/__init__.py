"""Training on several devices: the strategies, and the coordination of their ranks."""
