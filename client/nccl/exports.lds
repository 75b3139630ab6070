{
  global:
    ncclNetPlugin_v8;
    ncclNetPlugin_v10;
  local:
    *;
};
