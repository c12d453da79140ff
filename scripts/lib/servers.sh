# shellcheck shell=bash
# Gets, starts and stops private RabbitMQ and MongoDB servers. Sourced by the scripts one level up.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

# A user's usual limit of 1,024 open files is too low for the tests' MongoDB, which then aborts, and
# for the soak, whose silenced links keep their sockets.
ulimit -Sn 64000 2>/dev/null || ulimit -Sn hard

fail() {
  echo "$*" >&2
  exit 1
}

conda_installer() {
  command -v micromamba || command -v mamba || command -v conda
}

# provide PROGRAM PACKAGE DEFAULT_VERSION [WANTED_VERSION]
# Puts PROGRAM on PATH, or fails with no installer at hand. A wanted version overrides PATH.
provide() {
  local program=$1 package=$2 version=${4:-$3} installer
  local prefix=$root/.servers/$package-$version
  if [[ -z ${4:-} ]] && command -v "$program" >/dev/null; then return; fi
  if [[ ! -e $prefix/.complete ]]; then
    installer=$(conda_installer) || return 1
    echo "Installing $package $version from conda-forge into .servers/" >&2
    rm -rf "$prefix"
    "$installer" create --yes --quiet --prefix "$prefix" --override-channels \
      --channel conda-forge "$package=$version" >&2 || fail "Could not install $package $version."
    touch "$prefix/.complete"
  fi
  PATH=$prefix/bin:$PATH
}

# conda-forge's prometheus has no promtool, so this unpacks the system's package. It needs no root.
provide_promtool() {
  local prefix=$root/.servers/promtool
  if command -v promtool >/dev/null; then return; fi
  if [[ ! -e $prefix/.complete ]]; then
    command -v apt-get >/dev/null || return 1
    echo "Unpacking promtool from the system's packages into .servers/" >&2
    rm -rf "$prefix"
    mkdir -p "$prefix/apt/lists/partial"
    (
      cd "$prefix/apt" || exit
      apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD"
        -o "APT::Sandbox::User=$(id -un)")
      # Newer distributions give it a package of its own.
      "${apt[@]}" update &&
        { "${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus; } &&
        dpkg-deb --fsys-tarfile ./*.deb | tar -x -C "$prefix" ./usr/bin/promtool
    ) >&2 || return 1
    rm -rf "$prefix/apt"
    touch "$prefix/.complete"
  fi
  PATH=$prefix/usr/bin:$PATH
}

provide_servers() {
  provide mongod mongodb 8.0 "${MONGODB_VERSION:-}" &&
    provide rabbitmq-server rabbitmq-server 4.2 "${RABBITMQ_VERSION:-}" || return 1
  # Debian's wrapper on PATH insists on root and the system's folders; the real scripts do not.
  if [[ $(command -v rabbitmq-server) == /usr/sbin/* ]]; then PATH=/usr/lib/rabbitmq/bin:$PATH; fi
}

require_servers() {
  provide_servers ||
    fail "Install micromamba, mamba or conda, or put mongod and rabbitmq-server on PATH."
}

# Puts a Python with pika and pymongo first on PATH, for the tutorial and the benchmark's peer.
require_python() {
  local prefix=$root/.servers/python
  if [[ ! -e $prefix/.complete ]]; then
    echo "Installing pika and pymongo into .servers/" >&2
    python3 -m venv --clear "$prefix" || fail "Install Python 3.11 or later, with its venv module."
    "$prefix/bin/pip" install --quiet --disable-pip-version-check 'pika>=1.5,<2' 'pymongo==4.*' >&2 ||
      fail "Could not install pika and pymongo."
    touch "$prefix/.complete"
  fi
  PATH=$prefix/bin:$PATH
}

require_cargo() {
  command -v cargo >/dev/null || fail "Install Rust: https://rustup.rs"
}

listening() {
  (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null
}

# free_port VARIABLE [PREFERRED]: the tests take their own ports from 20000 up.
free_port() {
  next_port=${next_port:-$((10000 + RANDOM % 9000))}
  local port=${2:-$((next_port++))}
  while listening "$port"; do port=$((next_port++)); done
  printf -v "$1" %s "$port"
}

# await_port PORT PID LOG
await_port() {
  local deadline=$((SECONDS + 120))
  until listening "$1"; do
    if ! kill -0 "$2" 2>/dev/null || ((SECONDS > deadline)); then
      tail -n 20 "$3" >&2
      fail "A server did not start; its log ends as above."
    fi
    sleep 0.1
  done
}

# start_servers DIR AMQP_PORT MONGO_PORT [MONGOD_OPTION...]
# The variable rabbitmq_config can hold further lines for the broker. One before 4.0 may not know
# them, and gets none.
start_servers() {
  local dir=$1 amqp_port=$2 mongo_port=$3 distribution_port rabbitmq mongod
  shift 3
  export ERLANG_HOME=$dir/erlang ERL_EPMD_ADDRESS=127.0.0.1 ERL_EPMD_PORT
  free_port ERL_EPMD_PORT
  free_port distribution_port
  mkdir -p "$ERLANG_HOME"

  # Job control gives each server its own process group: Ctrl-C must not end them before the worker.
  set -m
  # Left to itself RabbitMQ would start an epmd that outlives it.
  epmd -port "$ERL_EPMD_PORT" </dev/null >"$ERLANG_HOME/log" 2>&1 &
  echo $! >"$ERLANG_HOME/pid"
  set +m
  await_port "$ERL_EPMD_PORT" $! "$ERLANG_HOME/log"
  # Only now, since rabbitmqctl too would start an epmd of its own.
  if [[ -n ${rabbitmq_config:-} && $(HOME=$ERLANG_HOME rabbitmqctl version) == 3.* ]]; then
    rabbitmq_config=
  fi
  set -m
  "$root/scripts/lib/rabbitmq" "$dir/rabbitmq" rabbit "$amqp_port" "$distribution_port" \
    "${rabbitmq_config:-}" </dev/null &
  rabbitmq=$!
  "$root/scripts/lib/mongod" "$dir/mongod" "$mongo_port" "$@" </dev/null &
  mongod=$!
  set +m
  disown -a
  await_port "$mongo_port" "$mongod" "$dir/mongod/log"
  await_port "$amqp_port" "$rabbitmq" "$dir/rabbitmq/log"
}

running() {
  local state
  state=$(ps -o stat= -p "$1") && [[ $state != *Z* ]]
}

# stop_servers DIR SIGNAL: ends every process that left a pid file under DIR.
stop_servers() {
  local file pid pids=()
  for file in "$1"/*/pid; do
    [[ -f $file ]] || continue
    pids+=("$(<"$file")")
    rm "$file"
  done
  ((${#pids[@]})) || return 0
  kill "-$2" "${pids[@]}" 2>/dev/null || true
  for pid in "${pids[@]}"; do
    while running "$pid"; do sleep 0.1; done
  done
}

# Starts servers that last as long as this script, and names them to the tests or the benchmark.
start_scratch_servers() {
  export TEST_DIR TEST_AMQP_PORT TEST_MONGO_PORT
  TEST_DIR=$(mktemp -d)
  trap 'stop_servers "$TEST_DIR" KILL; rm -rf "$TEST_DIR"' EXIT
  trap 'exit 130' INT TERM HUP
  free_port TEST_AMQP_PORT
  free_port TEST_MONGO_PORT
  start_servers "$TEST_DIR" "$TEST_AMQP_PORT" "$TEST_MONGO_PORT" --replSet test
}

# The same, but they stay up for the next run. A second call finds them by the file of variables.
start_kept_servers() {
  local dir=$root/.servers/kept
  # shellcheck source=/dev/null
  [[ -f $dir/variables ]] && . "$dir/variables" && listening "$TEST_AMQP_PORT" &&
    listening "$TEST_MONGO_PORT" && return
  stop_kept_servers
  mkdir -p "$dir"
  export TEST_DIR=$dir TEST_AMQP_PORT TEST_MONGO_PORT
  free_port TEST_AMQP_PORT
  free_port TEST_MONGO_PORT
  start_servers "$dir" "$TEST_AMQP_PORT" "$TEST_MONGO_PORT" --replSet test >/dev/null
  for name in TEST_DIR TEST_AMQP_PORT TEST_MONGO_PORT ERLANG_HOME ERL_EPMD_ADDRESS ERL_EPMD_PORT; do
    printf 'export %s=%q\n' "$name" "${!name}"
  done >"$dir/variables"
}

stop_kept_servers() {
  local dir=$root/.servers/kept file
  # After a reboot a pid file may name someone else's process.
  for file in "$dir"/*/pid; do
    [[ -f $file ]] || continue
    ps -o args= -p "$(<"$file")" | grep -qE 'mongod|beam|epmd' || rm "$file"
  done
  stop_servers "$dir" KILL
  rm -rf "$dir"
}
