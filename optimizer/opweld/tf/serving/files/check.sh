#!/bin/bash
# check.sh RTOL ATOL [SERVER_FLAG...]: starts the model server, sends it request.json, and holds
# its answer to expected.json. The stock image has neither curl nor Python, so this uses bash and awk.
set -u
export LC_ALL=C

here=$(dirname "$0")
rtol=$1 atol=$2
shift 2
name=${MODEL_NAME:-model}
port=${OPWELD_CHECK_PORT:-8501}
work=$(mktemp -d)

tensorflow_model_server --port="${OPWELD_CHECK_GRPC_PORT:-8500}" --rest_api_port="$port" \
    --model_name="$name" --model_base_path="${MODEL_BASE_PATH:-/models}/$name" \
    --max_num_load_retries=0 "$@" >"$work/log" 2>&1 &
server=$!
trap '{ kill -9 $server; wait $server; } 2>/dev/null; rm -rf "$work"' EXIT

give_up() {
    tail -n 20 "$work/log"
    cat <<END

opweld: $1
Do not serve this image. You can:
- build on another release, with --build-arg SERVING=tensorflow/serving:VERSION;
- optimize again with --target portable, whose result needs no library;
- or link the ops into a server that you build, as serving/BUILD describes.
END
    exit 1
} >&2

# ask METHOD PATH [FILE]: succeeds on status 200, and leaves the answer's body in $work/body.
ask() (
    : >"$work/body"
    exec 3<>"/dev/tcp/127.0.0.1/$port" || exit
    body=${3:-/dev/null}
    printf '%s %s HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n' \
        "$1" "$2" "$(wc -c <"$body")" >&3
    cat "$body" >&3
    timeout 300 cat <&3 >"$work/answer"
    sed '1,/^\r$/d' "$work/answer" >"$work/body"
    head -n 1 "$work/answer" | grep -q ' 200'
) 2>/dev/null

until ask GET "/v1/models/$name" && grep -q AVAILABLE "$work/body"; do
    if ! kill -0 $server 2>/dev/null; then
        grep -q 'Op type not registered' "$work/log" &&
            give_up "the server lacks an op of the model. It did not take the preloaded library, or the op is another library's."
        give_up "the server stopped while it loaded the model."
    fi
    [ $SECONDS -lt 1800 ] || give_up "the server did not load the model in 30 minutes."
    sleep 0.2
done

if [ ! -e "$here/request.json" ]; then
    echo "opweld: the server loads the model. No request could be recorded, so no answer was checked."
    exit 0
fi
ask POST "/v1/models/$name:predict" "$here/request.json" ||
    give_up "the server did not answer the recorded request. $(head -c 1000 "$work/body")"

# One string, number or word a line, with the brackets and colons.
tokens() {
    grep -oE '"([^"\\]|\\.)*"|[][{}:]|[^][{}:,"[:space:]]+' "$1"
}
tokens "$here/expected.json" >"$work/expected"
tokens "$work/body" >"$work/got"
difference=$(awk -v rtol="$rtol" -v atol="$atol" -f "$here/compare.awk" "$work/expected" "$work/got") ||
    give_up "the server's answer differs from the original model's: $difference"
echo "opweld: the server's answer matches the original model's."
