"""gRPC's interoperability cases, from Python's grpcio.

Usage: grpc-interop.py HOST:PORT [CERTIFICATES]

Run it in tests/proto. With the folder of the tests' certificates, it uses mutual TLS.
"""

import queue
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

sys.path.append(".")
pb, services = grpc.protos_and_services("grpc_testing.proto")
UP, DOWN = [27182, 8, 1828, 45904], [31415, 9, 2653, 58979]
INITIAL = ("x-grpc-test-echo-initial", "test_initial_metadata_value")
TRAILING = ("x-grpc-test-echo-trailing-bin", b"\xab\xab\xab")


def connect(address: str, folder: Path | None, client: str | None = "client") -> grpc.Channel:
    if folder is None:
        return grpc.insecure_channel(address)
    files = ["ca.pem", f"{client}.key", f"{client}.pem"] if client else ["ca.pem"]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*((folder / it).read_bytes() for it in files)))


address = sys.argv[1]
certificates = Path(sys.argv[2]) if sys.argv[2:] else None
channel = connect(address, certificates)
stub = services.TestServiceStub(channel)


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"found {found!r:.200}, and not {wanted!r:.200}")


def failure(call: Callable[[], object]) -> tuple[grpc.StatusCode, str]:
    try:
        call()
    except grpc.RpcError as error:
        return error.code(), error.details()
    sys.exit("the call should have failed")


def zeros(size: int) -> Any:
    return pb.Payload(body=bytes(size))


def large(**more: object) -> Any:
    return pb.SimpleRequest(response_size=314159, payload=zeros(271828), **more)


def asking(up: int, *down: int, **more: object) -> Any:
    return pb.StreamingOutputCallRequest(payload=zeros(up), response_parameters=[{"size": it} for it in down], **more)


def conversation(**options: object) -> tuple[queue.SimpleQueue[Any], Any]:
    """None ends the requests."""
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    return requests, stub.FullDuplexCall(iter(requests.get, None), **options)


def empty_unary() -> None:
    expect(stub.EmptyCall(pb.Empty()), pb.Empty())


def large_unary() -> None:
    expect(stub.UnaryCall(large()).payload, zeros(314159))


def client_streaming(compression: grpc.Compression | None = None) -> None:
    requests = (pb.StreamingInputCallRequest(payload=zeros(size)) for size in UP)
    expect(stub.StreamingInputCall(requests, compression=compression).aggregated_payload_size, 74922)


def compressed_requests() -> None:
    for compression in (grpc.Compression.Gzip, grpc.Compression.Deflate):
        expect(stub.UnaryCall(large(), compression=compression).payload, zeros(314159))
        client_streaming(compression)


def server_streaming() -> None:
    expect([reply.payload for reply in stub.StreamingOutputCall(asking(0, *DOWN))], [zeros(size) for size in DOWN])


def ping_pong() -> None:
    requests, replies = conversation()
    for up, down in zip(UP, DOWN):
        requests.put(asking(up, down))
        expect(next(replies).payload, zeros(down))
    requests.put(None)
    expect(list(replies), [])


def empty_stream() -> None:
    expect(list(stub.FullDuplexCall(iter([]))), [])


def custom_metadata() -> None:
    _, unary = stub.UnaryCall.with_call(large(), metadata=[INITIAL, TRAILING])
    duplex = stub.FullDuplexCall(iter([asking(271828, 314159)]), metadata=[INITIAL, TRAILING])
    expect(len(list(duplex)), 1)
    for call in (unary, duplex):
        expect((INITIAL in call.initial_metadata(), TRAILING in call.trailing_metadata()), (True, True))


def status_code_and_message(message: str = "test status message") -> None:
    status, wanted = {"code": 2, "message": message}, (grpc.StatusCode.UNKNOWN, message)
    expect(failure(lambda: stub.UnaryCall(large(response_status=status))), wanted)
    expect(failure(lambda: list(stub.FullDuplexCall(iter([asking(1, response_status=status)])))), wanted)


def special_status_message() -> None:
    status_code_and_message("\t\ntest with whitespace\r\nand Unicode BMP \u263a and non-BMP \U0001f608\t\n")


def long_status_message() -> None:
    # grpcio refuses long headers at random, so one try would prove little.
    for length in range(7_000, 200_000, 3_000):
        status = pb.EchoStatus(code=grpc.StatusCode.NOT_FOUND.value[0], message="row " * (length // 4))
        code, text = failure(lambda: stub.UnaryCall(pb.SimpleRequest(response_status=status)))
        expect((code, text[:6_000]), (grpc.StatusCode.NOT_FOUND, "row " * 1_500))


def unimplemented_method(service: str = "TestService") -> None:
    call = channel.unary_unary(f"/grpc.testing.{service}/UnimplementedCall")
    expect(failure(lambda: call(b""))[0], grpc.StatusCode.UNIMPLEMENTED)


def unimplemented_service() -> None:
    unimplemented_method("UnimplementedService")


def cancel_after_begin() -> None:
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    call = stub.StreamingInputCall.future(iter(requests.get, None))
    expect((call.cancel(), call.code()), (True, grpc.StatusCode.CANCELLED))
    requests.put(None)
    # That was grpcio's own state. Only another call shows how the server took it.
    empty_unary()


def cancel_after_first_response() -> None:
    requests, replies = conversation()
    requests.put(asking(UP[0], DOWN[0]))
    expect(next(replies).payload, zeros(DOWN[0]))
    replies.cancel()
    expect(failure(lambda: next(replies))[0], grpc.StatusCode.CANCELLED)
    requests.put(None)


def timeout_on_sleeping_server() -> None:
    for timeout in (0.001, 0.3):
        requests, replies = conversation(timeout=timeout)
        requests.put(asking(UP[0]))
        expect(failure(lambda: next(replies))[0], grpc.StatusCode.DEADLINE_EXCEEDED)
        requests.put(None)


def concurrent_large_unary() -> None:
    for call in [stub.UnaryCall.future(large()) for _ in range(1000)]:
        expect(len(call.result().payload.body), 314159)


def other_clients_are_refused() -> None:
    for other in (connect(address, None), connect(address, certificates, None), connect(address, certificates, "stranger")):
        expect(failure(lambda: services.TestServiceStub(other).EmptyCall(pb.Empty()))[0], grpc.StatusCode.UNAVAILABLE)


cases: list[Callable[[], None]] = [
    empty_unary, large_unary, client_streaming, compressed_requests, server_streaming, ping_pong, empty_stream,
    custom_metadata, status_code_and_message, special_status_message, long_status_message, unimplemented_method,
    unimplemented_service, cancel_after_begin, cancel_after_first_response, timeout_on_sleeping_server, concurrent_large_unary,
]
for case in cases + [other_clients_are_refused] * (certificates is not None):
    print(case.__name__, end=" ... ", flush=True)
    case()
    print("ok")
