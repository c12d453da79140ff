# shellcheck shell=bash
require_servers
