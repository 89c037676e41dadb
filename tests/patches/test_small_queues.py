from concurrent.futures import ThreadPoolExecutor

from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from strata_patches import small_queues


def test_messages_of_any_size_keep_their_order(monkeypatch):
    monkeypatch.setattr(MessageQueue, "__init__", MessageQueue.__init__)
    small_queues.apply()
    messages = [bytes([number]) * (10, small_queues.CHUNK_BYTES, 3 << 20)[number % 3] for number in range(25)]
    writer = MessageQueue(1, 1)
    reader = MessageQueue.create_from_handle(writer.export_handle(), 0)

    def read():
        reader.wait_until_ready()
        return [reader.dequeue(timeout=60) for _ in messages]

    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(read)
        writer.wait_until_ready()
        for message in messages:
            writer.enqueue(message, timeout=60)

    assert found.result() == messages
    assert writer.buffer.total_bytes_of_buffer < 3 << 20
