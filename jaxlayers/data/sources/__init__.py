"""Sources: datasets whose rows a loader can read in any order."""
