/* Prints the process mapping that its PMIx host gives, after a fence. */
#include <pmix.h>
#include <stddef.h>
#include <stdio.h>

/* What crates/launch/src/pmix/library.rs takes for granted. */
_Static_assert(sizeof(pmix_proc_t) == 260 && sizeof(pmix_value_t) == 32, "sizes");
_Static_assert(sizeof(pmix_info_t) == 552 && offsetof(pmix_info_t, value) == 520, "info");
_Static_assert(offsetof(pmix_value_t, data) == 8, "value");
_Static_assert(PMIX_STRING == 3 && PMIX_UINT32 == 14 && PMIX_GLOBAL == 3, "kinds");
_Static_assert(PMIX_OPERATION_SUCCEEDED == -157 && PMIX_RANK_WILDCARD == UINT32_MAX - 1, "codes");

int main(void) {
    pmix_proc_t job;
    pmix_value_t *mapping;
    if (PMIx_Init(&job, NULL, 0) || PMIx_Fence(NULL, 0, NULL, 0)) return 1;
    job.rank = PMIX_RANK_WILDCARD;
    if (PMIx_Get(&job, PMIX_ANL_MAP, NULL, 0, &mapping)) return 2;
    puts(mapping->data.string);
    return PMIx_Finalize(NULL, 0) != 0;
}
