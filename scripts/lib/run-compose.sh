# shellcheck shell=bash
# What scripts/run does when only Docker can provide the servers.

if ! docker compose version >/dev/null 2>&1; then
  fail "Install micromamba, mamba or conda, or Docker with Compose, to get RabbitMQ and MongoDB."
fi

compose() {
  docker compose --progress quiet --file "${root:?}/docker-compose.yml" "$@"
}

start() {
  echo "Building and starting the compose stack" >&2
  compose up --build --detach
}

restart_worker() {
  compose restart worker
}

worker_is_running() {
  [[ -n $(compose ps --quiet --status running worker) ]]
}

tool() {
  if [[ $1 != publish ]]; then
    compose exec --no-TTY worker company-worker "$@" </dev/null
    return
  fi
  local argument arguments=() mounts=()
  for argument in "$@"; do
    if [[ -f $argument ]]; then
      [[ $argument == /* ]] || argument=$PWD/$argument
      mounts+=(--volume "$argument:/input$argument:ro")
      argument=/input$argument
    fi
    arguments+=("$argument")
  done
  compose run --rm --no-TTY --no-deps --user "$(id -u)" ${mounts[@]+"${mounts[@]}"} worker "${arguments[@]}"
}

explain() {
  echo "Running. In another terminal: docker compose exec worker company-worker status"
}

stop() {
  trap '' INT TERM HUP
  compose down
}
