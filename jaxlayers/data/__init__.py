"""The host pipeline: sources, order, loader, queue and prefetcher."""
