/* The part of the PMI-1 library (RFC 13) that Open MPI 4 uses, over the wire protocol. */

#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SUCCESS = 0, FAIL = -1, ERR_INIT = 1, ERR_INVALID_ARG = 3, ERR_INVALID_KEY = 4,
       ERR_INVALID_VAL = 6, ERR_INVALID_LENGTH = 8 };

static int server = -1, own_rank, job_size;
static FILE *replies;
static char *reply;
static size_t reply_room;

/* What follows a field's name, such as " rc=", in the last reply. */
static const char *field(const char *name)
{
    const char *start = strstr(reply, name);
    return start ? start + strlen(name) : NULL;
}

/* Sends one line, and reads the one that answers it. */
static int ask(const char *format, ...)
{
    char *line;
    va_list arguments;
    ssize_t length, sent = 0;

    if (!replies)
        return ERR_INIT;
    va_start(arguments, format);
    length = vasprintf(&line, format, arguments);
    va_end(arguments);
    if (length < 0)
        return FAIL;
    while (sent < length) {
        ssize_t count = send(server, line + sent, length - sent, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            break;
        sent += count < 0 ? 0 : count;
    }
    free(line);
    if (sent < length)
        return FAIL;
    /* The server writes a reply whole, so a signal can come only before its first byte. */
    while ((length = getline(&reply, &reply_room, replies)) < 0) {
        if (feof(replies) || errno != EINTR)
            return FAIL;
        clearerr(replies);
    }
    reply[strcspn(reply, "\n")] = '\0';
    return field(" rc=") && atoi(field(" rc=")) == 0 ? SUCCESS : FAIL;
}

static int give_number(int *result, int value)
{
    if (!replies)
        return ERR_INIT;
    if (!result)
        return ERR_INVALID_ARG;
    *result = value;
    return SUCCESS;
}

static int ask_number(const char *command, const char *name, int *result)
{
    int problem = ask("cmd=%s\n", command);
    return problem ? problem : field(name) ? give_number(result, atoi(field(name))) : FAIL;
}

static int give_text(const char *name, char *result, int room)
{
    const char *text = field(name);
    if (!text || !result)
        return text ? ERR_INVALID_ARG : FAIL;
    return snprintf(result, room > 0 ? room : 0, "%s", text) < room ? SUCCESS : ERR_INVALID_LENGTH;
}

int PMI_Init(int *spawned)
{
    const char *descriptor = getenv("PMI_FD"), *rank = getenv("PMI_RANK");
    const char *size = getenv("PMI_SIZE");

    if (spawned)
        *spawned = 0;
    if (replies)
        return SUCCESS;
    if (!descriptor || !rank || !size || !(replies = fdopen(server = atoi(descriptor), "r")))
        return FAIL;
    own_rank = atoi(rank);
    job_size = atoi(size);
    return ask("cmd=init pmi_version=1 pmi_subversion=1\n");
}

int PMI_Initialized(int *initialized)
{
    if (!initialized)
        return ERR_INVALID_ARG;
    *initialized = replies != NULL;
    return SUCCESS;
}

int PMI_Finalize(void)
{
    int problem = ask("cmd=finalize\n");
    if (replies)
        fclose(replies);
    replies = NULL;
    return problem;
}

/* There is no answer: the job is ended. */
int PMI_Abort(int exit_code, const char message[])
{
    if (message && *message && strcmp(message, "N/A") != 0)
        fprintf(stderr, "%s\n", message);
    if (replies)
        dprintf(server, "cmd=abort exitcode=%d\n", exit_code);
    fflush(NULL);
    _exit(exit_code);
}

int PMI_Get_rank(int *rank) { return give_number(rank, own_rank); }
int PMI_Get_size(int *size) { return give_number(size, job_size); }
int PMI_Get_appnum(int *number) { return ask_number("get_appnum", " appnum=", number); }
int PMI_Get_universe_size(int *size) { return ask_number("get_universe_size", " size=", size); }
int PMI_KVS_Get_name_length_max(int *max) { return ask_number("get_maxes", " kvsname_max=", max); }
int PMI_KVS_Get_key_length_max(int *max) { return ask_number("get_maxes", " keylen_max=", max); }
int PMI_KVS_Get_value_length_max(int *max) { return ask_number("get_maxes", " vallen_max=", max); }
int PMI_Barrier(void) { return ask("cmd=barrier_in\n"); }

int PMI_KVS_Get_my_name(char name[], int length)
{
    int problem = ask("cmd=get_my_kvsname\n");
    return problem ? problem : give_text(" kvsname=", name, length);
}

int PMI_KVS_Put(const char name[], const char key[], const char value[])
{
    if (!name || !key || !value)
        return ERR_INVALID_ARG;
    if (strpbrk(key, " \n"))
        return ERR_INVALID_KEY;
    if (strchr(value, '\n'))
        return ERR_INVALID_VAL;
    return ask("cmd=put kvsname=%s key=%s value=%s\n", name, key, value);
}

int PMI_KVS_Commit(const char name[]) { return !replies ? ERR_INIT : name ? SUCCESS : FAIL; }

int PMI_KVS_Get(const char name[], const char key[], char value[], int length)
{
    if (!name || !key)
        return ERR_INVALID_ARG;
    if (!replies)
        return ERR_INIT;
    if (strpbrk(key, " \n") || ask("cmd=get kvsname=%s key=%s\n", name, key))
        return ERR_INVALID_KEY;
    return give_text(" value=", value, length);
}

/* Counts the ranks on this node, and stores as many as there is room for. */
static int clique(int ranks[], int room)
{
    const char *at;
    int count = 0;

    if (ask("cmd=get kvsname=- key=pureflux.clique\n"))
        return -1;
    for (at = field(" value="); at; count++) {
        if (count < room)
            ranks[count] = atoi(at);
        at = strchr(at, ',');
        at = at ? at + 1 : NULL;
    }
    return count;
}

int PMI_Get_clique_size(int *size)
{
    int count = clique(NULL, 0);
    return count < 0 ? FAIL : give_number(size, count);
}

int PMI_Get_clique_ranks(int ranks[], int length)
{
    int count = ranks ? clique(ranks, length) : -1;
    return count < 0 ? FAIL : count > length ? ERR_INVALID_LENGTH : SUCCESS;
}
