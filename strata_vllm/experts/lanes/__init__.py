"""The ways in which a missed expert is served: the link, the CPU, the disk and helper cards."""
