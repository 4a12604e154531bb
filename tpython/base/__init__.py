"""What every layer needs: errors, paths, stored files, locks, messages and units."""
