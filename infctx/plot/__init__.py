"""From the logs of runs to one picture: finding -> logs and settings -> stretch -> joining -> drawing. No torch."""
