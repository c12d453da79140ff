# shellcheck shell=bash
# What scripts/run does with servers that run as plain processes.

data=${root:?}/.data
binary=${CARGO_TARGET_DIR:-$root/target}/debug/company-worker

start() {
  local amqp_port mongo_port http_port
  require_cargo
  if [[ -f $data/owner ]] && ps -o args= -p "$(<"$data/owner")" | grep -q 'run'; then
    trap - EXIT
    fail "scripts/run is already running here, as process $(<"$data/owner")."
  fi
  mkdir -p "$data"
  echo $$ >"$data/owner"
  # After a crash these may name other people's processes by now.
  rm -f "$data"/*/pid
  # Unoptimized, and with the tests' features, so that scripts/test need not compile it all again.
  cargo test --locked --no-run --test files --manifest-path "$root/Cargo.toml"

  free_port amqp_port 5672
  free_port mongo_port 27017
  free_port http_port 8080
  cat >"$data/worker.toml" <<EOF
amqp.url = "amqp://guest:guest@127.0.0.1:$amqp_port/%2f"
amqp.queue_type = "quorum"
mongo.url = "mongodb://127.0.0.1:$mongo_port"
http.listen = "127.0.0.1:$http_port"
log.level = "warn"
EOF
  # Settings meant for other servers must not send the example there.
  unset COMPANY_WORKER__{AMQP,MONGO}__URL{,_FILE}
  echo "Starting RabbitMQ and MongoDB" >&2
  # The shipped broker's times and delivery limit.
  # shellcheck disable=SC2034
  rabbitmq_config=$(grep -E '^(message_interceptors|default_policies)' "$root/deploy/rabbitmq.conf")
  start_servers "$data" "$amqp_port" "$mongo_port"
  {
    printf 'export PATH=%q:"%s"\n' "${binary%/*}" "\$PATH"
    echo "export COMPANY_WORKER__AMQP__URL=amqp://guest:guest@127.0.0.1:$amqp_port/%2f"
    echo "export COMPANY_WORKER__MONGO__URL=mongodb://127.0.0.1:$mongo_port"
    echo "export COMPANY_WORKER__HTTP__LISTEN=127.0.0.1:$http_port"
  } >"$data/env"
  ${servers_only:?} || start_worker
}

start_worker() {
  # In its own process group, so that Ctrl-C does not count as a second signal.
  set -m
  "$binary" --config "$data/worker.toml" run </dev/null &
  worker=$!
  set +m
}

stop_worker() {
  if [[ -n ${worker:-} ]] && kill "$worker" 2>/dev/null; then wait "$worker" || true; fi
}

restart_worker() {
  stop_worker
  start_worker
}

worker_is_running() {
  running "$worker"
}

tool() {
  "$binary" --config "$data/worker.toml" "$@"
}

explain() {
  echo "Running. In another terminal: ${binary#"$PWD/"} --config ${data#"$PWD/"}/worker.toml status"
}

stop() {
  trap '' INT TERM HUP
  [[ $(cat "$data/owner" 2>/dev/null) == "$$" ]] || return 0
  stop_worker
  stop_servers "$data" TERM
  rm "$data/owner"
}
