"""The gRPC example, between processes whose kernel drops packets."""

from lab import Lab, nft
from lab.programs import grpc_example

PRINTED = "Say: hello\nChat: one\nChat: two\nRepeat: 16 MiB\n"
LOSS = "chain c { type filter hook input priority 0; numgen inc mod 50 == 49 counter drop; }"


def test_the_example_calls_over_rdma_and_tcp_under_loss(lab: Lab) -> None:
    grpc = f"{grpc_example()} {{}} 127.0.0.2:7".format
    nft.run(lab.host, f"table inet loss {{ {LOSS}; }}")
    lab.host.start(f"env ENARA_DEVICE=udp {grpc('serve')}").wait_for("over roce")
    for device in ("udp", "verbs:absent"):
        before = sum(nft.counters(lab.host))
        assert lab.host.run(f"env ENARA_DEVICE={device} {grpc('call')}").stdout == PRINTED
        assert sum(nft.counters(lab.host)) > before
