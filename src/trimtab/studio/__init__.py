"""`trimtab studio`, the web interface to recipes and runs. Its own process never imports torch."""
