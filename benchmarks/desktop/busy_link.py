"""Keeps the link and the RAM behind it busy, so that a server beside this gets about half of each."""

import torch


def main() -> None:
    source = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)  # larger than the CPU's caches
    target = torch.empty(4 << 20, dtype=torch.uint8, device="cuda")
    done = torch.cuda.Event(blocking=True)  # so that waiting takes no core
    print("busy", flush=True)
    while True:
        for piece in source.split(len(target)):
            target.copy_(piece, non_blocking=True)
        done.record()
        done.synchronize()


if __name__ == "__main__":
    main()
