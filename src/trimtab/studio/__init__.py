"""`trimtab studio`: the commands and the run folders, in a browser. Its own process never imports torch."""
