"""Side-by-side measurements. Each module's `report()` is one section of README.md or docs/performance.md."""
