"""Generated from protos/rowsift/v1 by `make stubs`."""
