import socket

from afm_services.gateway.connections import TimedConnection


async def test_a_replys_body_does_not_wait_for_its_head_to_be_acknowledged(gateway, monkeypatch):
    receive, is_prompt = TimedConnection.data_received, []

    def noting(connection, data):
        own = connection.transport.get_extra_info("socket")
        is_prompt.append(bool(own.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)))
        receive(connection, data)

    monkeypatch.setattr(TimedConnection, "data_received", noting)
    await (await gateway()).get("/")
    assert set(is_prompt) == {True}
