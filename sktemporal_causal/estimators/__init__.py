"""One module or package a method. The public names are in the top-level package."""
