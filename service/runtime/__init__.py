"""What every controller runs on: the queue, workers, leader election, probes, metrics and logs."""
