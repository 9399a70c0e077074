"""These scripts are copied into an export and run there. trimtab itself never imports them."""
