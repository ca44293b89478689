"""Computes which row comes at each position of an epoch, from the seed and the epoch alone.

A saved state holds a position and no rows, so the results of these modules must never change. A
better order needs a new `OrderVersion`, and the old one stays for the states that were saved in it.
"""
