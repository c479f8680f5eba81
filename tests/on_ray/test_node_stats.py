from tests.support import needs_ray, run_script


def test_silent_node_holds_up_neither_an_exit_handler_nor_the_exit(tmp_path, monkeypatch):
    needs_ray()
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")  # No Ray runs, so there is no token.
    program = """
        import atexit, socket, threading
        from tidegate.on_ray.introspection.node_stats import ask_nodes

        silent = socket.create_server(("127.0.0.1", 0))
        address, port = silent.getsockname()
        node = {"NodeID": "a", "NodeManagerAddress": address, "NodeManagerPort": port}

        @atexit.register
        def look():
            before = set(threading.enumerate())
            answers = ask_nodes([node], False)
            still_asking = set(threading.enumerate()) - before
            print(answers, {thread.daemon for thread in still_asking})
    """
    assert run_script(tmp_path, program).stdout == "{} {True}\n"
