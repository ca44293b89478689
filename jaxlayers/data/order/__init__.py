"""Which row comes when: pure arithmetic, which saved states depend on and so may never change."""
