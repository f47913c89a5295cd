"""Training on several devices: the strategies, and how their ranks keep together."""
