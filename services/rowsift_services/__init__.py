"""The Rowsift services. Only `rowsift_services.plugins` is public."""
