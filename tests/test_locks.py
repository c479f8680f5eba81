from tests.support import run_script


def test_interrupt_never_leaves_a_lock_held(tmp_path):
    program = """
        import signal
        from tidegate._locks import RLock

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        left_held = 0
        for _ in range(1000):
            lock = RLock()
            try:
                signal.setitimer(signal.ITIMER_REAL, 5e-5)
                while True:
                    with lock:
                        pass
            except KeyboardInterrupt:
                left_held += lock._is_owned()
        print(left_held)
    """
    assert run_script(tmp_path, program).stdout == "0\n"
