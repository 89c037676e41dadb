"""What `strata doctor` checks. A server that is starting makes the quick checks too."""
