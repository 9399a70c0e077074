"""Scripts that are copied into an export, and run there. trimtab never imports them."""
