"""Every Python below `asgi-recorder run` imports this as it starts, so it keeps to what any version can parse."""

import os
import sys
import warnings

_ours = sys.modules.pop("sitecustomize")
_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]

try:
    # The program's own comes first, since it may be what makes the package importable.
    __import__("sitecustomize")
except ImportError as error:
    if str(error).replace("'", "") != "No module named sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
    if sys.version_info >= (3, 11):  # noqa: UP036
        _before = set(sys.modules)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                from asgi_recorder._cli.run import child

                child.start()
        except Exception:
            pass  # its variables still point at the proxy

        # The program's folder is not on the path yet. Its own `secrets.py` must not lose to the one that we imported.
        _script = getattr(sys, "argv", [""])[0]
        try:
            _home = os.getcwd() if _script in ("", "-", "-c", "-m") else os.path.dirname(os.path.realpath(_script))
        except OSError:  # the working folder has been removed
            _home = _folder
        _added = set(sys.modules) - _before
        _hidden = {
            name
            for name in _added
            for file in (name + ".py", os.path.join(name, "__init__.py"))
            if "." not in name and os.path.isfile(os.path.join(_home, file))
            if os.path.join(_home, file) != getattr(sys.modules[name], "__file__", None)
        }
        for _name in _added:
            if _name.partition(".")[0] in _hidden:
                del sys.modules[_name]
