"""What launchd runs in place of `-m bridge`. Installed agents name this module, so it must stay where it is.

launchd restarts after every failure or after none. A usage error would only happen again, so here it counts as success.
"""

from bridge.commands import main

try:
    main()
except SystemExit as ended:
    if ended.code != 2:
        raise
