"""One module or package for each outside system. They import only `voltray.core`."""
