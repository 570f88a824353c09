"""A package or file per resource: observe, ask the pure code, write, report."""
