"""Peers on the kernel's own sockets, run as `python3 peers.py NAME ARGUMENT...`."""

import base64
import hashlib
import http.client
import io
import socket
import ssl
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
TEXT, CLOSE, PING, PONG = 1, 8, 9, 10
TIMEOUT = 120


def udp_client(host: str, port: str, *sizes: str) -> None:
    """Sends a datagram of each size, and checks that it comes back."""
    with _udp_socket(host) as udp:
        udp.settimeout(TIMEOUT)
        udp.connect((host, int(port)))
        for size in sizes:
            payload = hashlib.shake_128(size.encode()).digest(int(size))
            udp.send(payload)
            assert udp.recv(1 << 16) == payload


def udp_server(host: str, port: str) -> None:
    """Sends every datagram back."""
    with _udp_socket(host) as udp:
        udp.bind((host, int(port)))
        print("listening", flush=True)
        while True:
            udp.sendto(*udp.recvfrom(1 << 16))


def feed(host: str, port: str, *numbers: str) -> None:
    """Sends these sequence numbers."""
    with _udp_socket(host) as udp:
        for number in numbers:
            udp.sendto(struct.pack("!Q4s", int(number), b"tick"), (host, int(port)))


def websocket(certificate: str, key: str) -> None:
    """Serves wss:// on port 443. It pings before it sends each text back, in capitals."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with socket.create_server(("", 443)) as listener:
        print("listening", flush=True)
        while True:
            try:
                with context.wrap_socket(listener.accept()[0], server_side=True) as tls:
                    _converse(tls)
            except ssl.SSLError as error:
                print("refused:", error.reason, flush=True)


def tcp_server(port: str) -> None:
    """Sends TCP back. For "udp" it sends a datagram to port 5000 instead, and for "rst" a reset."""

    def converse(tcp: socket.socket, host: str) -> None:
        with tcp:
            while (data := tcp.recv(1 << 16)) not in (b"", b"rst"):
                if data == b"udp":
                    with _udp_socket(host) as udp:
                        udp.sendto(data, (host, 5000))
                else:
                    tcp.sendall(data)
            if data:
                tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with socket.create_server(("", int(port))) as listener, ThreadPoolExecutor(8) as pool:
        print("listening", flush=True)
        while True:
            tcp, (host, _) = listener.accept()
            pool.submit(converse, tcp, host)


def tcp_client(host: str, port: str, *sizes: str) -> None:
    """Sends each size on a connection of its own, all at once, and checks that it comes back."""

    def send(tcp: socket.socket, payload: bytes) -> None:
        tcp.sendall(payload)
        tcp.shutdown(socket.SHUT_WR)

    def converse(size: str) -> None:
        payload = hashlib.shake_128(size.encode()).digest(int(size))
        with socket.create_connection((host, int(port)), TIMEOUT) as tcp:
            pool.submit(send, tcp, payload)
            assert tcp.makefile("rb").read() == payload

    with ThreadPoolExecutor(2 * len(sizes)) as pool:
        list(pool.map(converse, sizes))


def http_client(host: str, port: str, connections: str) -> None:
    """Makes several requests on each of several connections at once, to the hyper example."""

    def converse(number: int) -> None:
        client = http.client.HTTPConnection(host, int(port), timeout=TIMEOUT)

        def ask(method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
            client.request(method, path, body)
            response = client.getresponse()
            return response.status, response.read()

        client.connect()
        ip, own_port = client.sock.getsockname()
        for size in (0, 1, 300_000):
            payload = hashlib.shake_128(bytes([number])).digest(size)
            assert ask("POST", "/echo", payload) == (200, payload)
        assert ask("GET", "/other")[0] == 404
        # The same port shows that the connection was kept.
        assert ask("GET", "/") == (200, f"hello, {ip}:{own_port}\n".encode())
        client.close()

    with ThreadPoolExecutor(int(connections)) as pool:
        list(pool.map(converse, range(int(connections))))


def deaf_client(host: str) -> None:
    """Asks `enara tcp serve` for echoes, and sends until that blocks, without reading any."""
    with socket.create_connection((host, 7472), TIMEOUT) as tcp:
        tcp.sendall(b"enaratcp\x01\x01")
        tcp.settimeout(1)
        try:
            for _ in range(1000):
                tcp.sendall(bytes(1 << 16))
        except TimeoutError:
            print("blocked", flush=True)
            time.sleep(TIMEOUT)


def _udp_socket(host: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)


def _converse(tls: ssl.SSLSocket) -> None:
    reader = tls.makefile("rb")
    key = b""
    while (line := reader.readline().strip()) != b"":
        if line.lower().startswith(b"sec-websocket-key:"):
            key = line.split()[1]
    accept = base64.b64encode(hashlib.sha1(key + WEBSOCKET_GUID).digest())
    tls.sendall(
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n"
    )
    while True:
        kind, payload = _read_frame(reader)
        print({TEXT: "text", CLOSE: "close", PONG: "pong"}[kind], flush=True)
        if kind == CLOSE:
            return
        if kind == TEXT:
            tls.sendall(_frame(PING, b"there?") + _frame(TEXT, payload.upper()))


def _read_frame(reader: io.BufferedReader) -> tuple[int, bytes]:
    first, second = reader.read(2)
    size = second & 0x7F
    if size >= 126:
        size = int.from_bytes(reader.read(2 if size == 126 else 8), "big")
    mask = reader.read(4)
    return first & 0xF, bytes(byte ^ mask[at % 4] for at, byte in enumerate(reader.read(size)))


def _frame(kind: int, payload: bytes) -> bytes:
    size = bytes([len(payload)]) if len(payload) < 126 else struct.pack("!BH", 126, len(payload))
    return bytes([0x80 | kind]) + size + payload


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
