#!/usr/bin/env bash
# check-shm.sh COMMAND...: run the command, and fail if it leaves anything in /dev/shm.
#
# Other programs use /dev/shm too, so the command gets an empty one of its own. That takes the
# right to mount. Without it, a new file may be anyone's, and is only reported.
set -uo pipefail

mount_own="mount -t tmpfs -o size=50%,mode=1777 tmpfs /dev/shm"
if [ -z "${KVSHM_TEST_OWN_SHM:-}" ] && unshare --mount $mount_own 2>/dev/null; then
  KVSHM_TEST_OWN_SHM=1 exec unshare --mount sh -c "$mount_own"' && exec "$@"' sh "$0" "$@"
fi

before=$(ls -A /dev/shm)
"$@"
status=$?
left=$(comm -13 <(echo "$before") <(ls -A /dev/shm))

if [ -z "$left" ]; then
  echo "Nothing is left in /dev/shm."
elif [ -n "${KVSHM_TEST_OWN_SHM:-}" ]; then
  printf 'FAILED: the tests left these in /dev/shm:\n%s\n' "$left" >&2
  exit 1
else
  printf 'Warning: the tests or another program left these in /dev/shm:\n%s\n' "$left" >&2
fi
exit $status
