"""A TCP relay on loopback, which stands for a slow or broken connection to the workbench."""

import socket
import time
from contextlib import suppress
from threading import Event, Lock, Thread


class Relay:
    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self._sockets, self._lock, self._is_cut, self._flowing = set(), Lock(), False, Event()
        self._flowing.set()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.delay = 0.0
        """The seconds for which each piece of data waits, in either direction."""

    def hold(self):
        """Passes nothing on until `restore`, while both ends still believe that they are connected."""
        self._flowing.clear()

    def cut(self):
        """Drops every connection, with any data that is held, and each new one until `restore`."""
        with self._lock:
            self._is_cut = True
            _hang_up(*self._sockets)
        self._flowing.set()

    def restore(self):
        self._is_cut = False
        self._flowing.set()

    def __enter__(self):
        Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut()
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                Thread(target=self._join, args=[self._listener.accept()[0]], daemon=True).start()

    def _join(self, browser):
        with suppress(OSError), browser, socket.create_connection(("127.0.0.1", self._port)) as server:
            with self._lock:
                if self._is_cut:
                    return
                self._sockets |= {browser, server}
            (answers := Thread(target=self._pass_on, args=[server, browser], daemon=True)).start()
            self._pass_on(browser, server)
            answers.join()
            with self._lock:
                self._sockets -= {browser, server}

    def _pass_on(self, sender, receiver):
        with suppress(OSError):
            while data := sender.recv(1 << 20):
                time.sleep(self.delay)
                self._flowing.wait()
                receiver.sendall(data)
        _hang_up(sender, receiver)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
