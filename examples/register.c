/* Allocates registered memory, and prints what a peer needs in order to read it.
 *
 *   cc register.c -lrdmareg */
#include <inttypes.h>
#include <rdmareg.h>
#include <stdio.h>
#include <stdlib.h>

static void Check(rdmareg_reason reason) {
  if (reason == RDMAREG_OK) return;
  fprintf(stderr, "%s: %s\n", rdmareg_reason_name(reason), rdmareg_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  rdmareg_client* client = NULL;
  Check(rdmareg_connect(NULL, &client));

  const rdmareg_register_options options = {
      .size = sizeof options, .access = RDMAREG_ACCESS_REMOTE_READ, .label = "example"};
  rdmareg_lease* lease = NULL;
  Check(rdmareg_allocate(client, 1 << 20, &options, &lease));

  rdmareg_lease_info info = {.size = sizeof info};
  Check(rdmareg_lease_get_info(lease, &info));
  *(char*)info.pointer = '!';

  rdmareg_segment segment;
  Check(rdmareg_lease_segment(lease, NULL, &segment));
  printf("%" PRIu64 " bytes at %#" PRIx64 " with rkey %#" PRIx32 "\n", segment.length,
         segment.address, segment.rkey);

  Check(rdmareg_release(lease));
  rdmareg_close(client);
  return EXIT_SUCCESS;
}
