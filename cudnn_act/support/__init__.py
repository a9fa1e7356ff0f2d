"""What every layer uses: dtypes, sizes, caches and the owner of foreign handles."""
