import multiprocessing


def in_forked_child(work):
    """What `work` returns in a child that is forked now."""
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(work()))
    child.start()
    sender.close()
    try:
        assert results.poll(60), "the child hangs"
        child.join(60)
        return results.recv()
    finally:
        child.kill()
