"""A loopback TCP proxy that can add latency, limit bandwidth, or cut a connection in the middle of a message."""

import queue
import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, listen, target, bytes_per_s=None, delay_s=0.0):
        self._server, self._target = socket.create_server(listen), target
        self._bytes_per_s, self._delay_s = bytes_per_s, delay_s
        self.cut_after_bytes = []  # each new connection pops its byte limit from this list, if it is not empty
        self.cut_count = self.byte_count = 0
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client = self._server.accept()[0]
                threading.Thread(target=self._relay_connection, args=[client], daemon=True).start()

    def _relay_connection(self, client):
        with client, suppress(OSError), socket.create_connection(self._target) as upstream:
            remaining_bytes = [self.cut_after_bytes.pop(0) if self.cut_after_bytes else float("inf")]
            limit_bytes = remaining_bytes[0]
            threads = []
            for source, sink in ((client, upstream), (upstream, client)):
                chunks = queue.SimpleQueue()
                threads.append(threading.Thread(target=self._read_chunks, args=[source, chunks], daemon=True))
                threads.append(
                    threading.Thread(
                        target=self._write_chunks, args=[chunks, sink, source, remaining_bytes], daemon=True
                    )
                )
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            if remaining_bytes[0] < 0:
                self.cut_count += 1
            elif limit_bytes < float("inf"):  # the connection ended before its limit, so cut a later one
                self.cut_after_bytes.append(max(1, limit_bytes // 2))

    def _read_chunks(self, source, chunks):
        with suppress(OSError):
            while chunk := source.recv(256 if self._bytes_per_s else 65_536):
                chunks.put((time.monotonic() + self._delay_s, chunk))
        chunks.put((time.monotonic() + self._delay_s, b""))

    def _write_chunks(self, chunks, sink, source, remaining_bytes):
        with suppress(OSError):
            while remaining_bytes[0] >= 0:
                due_s, chunk = chunks.get()
                time.sleep(
                    max(0, due_s - time.monotonic()) + (len(chunk) / self._bytes_per_s if self._bytes_per_s else 0)
                )
                if not chunk:
                    break
                self.byte_count += len(chunk)
                allowed_bytes, remaining_bytes[0] = remaining_bytes[0], remaining_bytes[0] - len(chunk)
                sink.sendall(chunk[: max(0, int(min(allowed_bytes, len(chunk))))])
        for connection in (sink, source):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
