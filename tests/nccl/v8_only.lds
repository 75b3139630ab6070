{
  global:
    ncclNetPlugin_v8;
  local:
    *;
};
