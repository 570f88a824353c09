# Starts the sandbox's KMS plugin from a sidecar's arguments: --listen=unix://SOCKET --key=NAME
for argument; do
  case $argument in
    --listen=*) socket=${argument#--listen=unix://} ;;
    --key=*) key=${argument#--key=} ;;
  esac
done
rm -f "${socket:?--listen is missing}"
exec python /plugin/kms_plugin.py "$socket" /vault "${key:?--key is missing}"
