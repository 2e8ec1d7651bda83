"""The launch-latency comparison that `fastlaunch bench` and the benchmark suite share."""
