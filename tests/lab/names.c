/* Prints what the calls that need no device say, to compare our library with rdma-core. */
#include <rdma/rdma_cma.h>
#include <stdio.h>

int main(void)
{
	for (int it = -1; it < 30; it++) {
		printf("%d: %s, %s, %s, %s, %s\n", it, ibv_wc_status_str(it), ibv_event_type_str(it),
		       ibv_node_type_str(it), ibv_port_state_str(it), rdma_event_str(it));
		int multiple = ibv_rate_to_mult(it), mbps = ibv_rate_to_mbps(it);
		printf("%d %d %d %d\n", multiple, mult_to_ibv_rate(multiple), mbps, mbps_to_ibv_rate(mbps));
	}
	return 0;
}
