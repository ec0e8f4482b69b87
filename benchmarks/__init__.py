"""Side-by-side timings of ensbench and the plain way of doing the same job. Run `make bench`."""
