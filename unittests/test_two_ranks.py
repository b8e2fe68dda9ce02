"""Two CPU ranks on the loopback interface give what one rank does. `two_ranks.py` compares them."""

import socket
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor

from .support import needs_paddle_3, run_python


def free_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


class TwoRanks(unittest.TestCase):
    @needs_paddle_3
    def test_experts_and_tables(self):
        addresses = [free_address() for _ in range(2)]

        def run(rank):
            return run_python(
                *("-m", "unittests.two_ranks", folder),
                CUDA_VISIBLE_DEVICES="",
                PADDLE_DISTRI_BACKEND="gloo",
                GLOO_SOCKET_IFNAME="lo",
                PADDLE_TRAINER_ID=str(rank),
                PADDLE_TRAINERS_NUM="2",
                PADDLE_CURRENT_ENDPOINT=addresses[rank],
                PADDLE_TRAINER_ENDPOINTS=",".join(addresses),
            )

        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            ranks = list(pool.map(run, range(2)))
        for rank in ranks:
            self.assertEqual(rank.returncode, 0, "\n".join(r.stderr[-3000:] for r in ranks))
            self.assertIn("all agree", rank.stdout)
