/* A DuckDB extension that forwards the scalar functions of runtime/service.py to a Python worker, over the
 * socket named by DUCKRT_SOCKET. It contains no application logic. wire.py describes the messages.
 *
 * It uses only version 1.2.0 of DuckDB's C extension API, a table of function pointers whose order is
 * frozen. So it needs no header, and one source serves every later DuckDB. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* ---- DuckDB's API ---- */

typedef void *Handle;
typedef uint64_t Index;
typedef struct { Index counts[3]; void *pointers[3]; } Result;
typedef struct { uint32_t length; char prefix[4]; const char *pointer; } String; /* up to 12 bytes are stored inline */
typedef struct {
    void (*set_error)(Handle, const char *);
    Handle *(*get_database)(Handle);
    void *const *(*get_api)(Handle, const char *);
} Access;
enum Type { BIGINT = 5, DOUBLE = 11, VARCHAR = 17, ANY = 34 };

static void *api[307];
#define API(slot, result, ...) ((result (*)(__VA_ARGS__))api[slot])
#define duckdb_connect API(3, int, Handle, Handle *)
#define duckdb_disconnect API(6, void, Handle *)
#define duckdb_query API(13, int, Handle, const char *, Result *)
#define duckdb_destroy_result API(14, void, Result *)
#define duckdb_result_error API(21, const char *, Result *)
#define duckdb_create_logical_type API(156, Handle, int)
#define duckdb_get_type_id API(166, int, Handle)
#define duckdb_destroy_logical_type API(184, void, Handle *)
#define duckdb_destroy_data_chunk API(187, void, Handle *)
#define duckdb_data_chunk_get_column_count API(189, Index, Handle)
#define duckdb_data_chunk_get_vector API(190, Handle, Handle, Index)
#define duckdb_data_chunk_get_size API(191, Index, Handle)
#define duckdb_vector_get_column_type API(193, Handle, Handle)
#define duckdb_vector_get_data API(194, void *, Handle)
#define duckdb_vector_get_validity API(195, uint64_t *, Handle)
#define duckdb_vector_ensure_validity_writable API(196, void, Handle)
#define duckdb_vector_assign_string_element_len API(198, void, Handle, Index, const char *, Index)
#define duckdb_create_scalar_function API(209, Handle, void)
#define duckdb_destroy_scalar_function API(210, void, Handle *)
#define duckdb_scalar_function_set_name API(211, void, Handle, const char *)
#define duckdb_scalar_function_set_varargs API(212, void, Handle, Handle)
#define duckdb_scalar_function_set_special_handling API(213, void, Handle)
#define duckdb_scalar_function_set_volatile API(214, void, Handle)
#define duckdb_scalar_function_set_return_type API(216, void, Handle, Handle)
#define duckdb_scalar_function_set_extra_info API(217, void, Handle, const void *, void (*)(void *))
#define duckdb_scalar_function_set_function API(218, void, Handle, void (*)(Handle, Handle, Handle))
#define duckdb_register_scalar_function API(219, int, Handle, Handle)
#define duckdb_scalar_function_get_extra_info API(220, void *, Handle)
#define duckdb_scalar_function_set_error API(221, void, Handle, const char *)
#define duckdb_fetch_chunk API(306, Handle, Result)

/* ---- Messages ---- */

typedef struct { char name[16]; uint32_t row_count, column_count; uint64_t size; } Header;

static int worker_socket = -1;
static bool is_broken; /* after a truncated message, the stream is out of sync */
static pthread_mutex_t socket_mutex = PTHREAD_MUTEX_INITIALIZER;

#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0 /* macOS has SO_NOSIGPIPE instead */
#endif

static void transfer_bytes(void *bytes, size_t size, bool is_sending) {
    for (char *next = bytes; size && !is_broken;) {
        ssize_t transferred =
            is_sending ? send(worker_socket, next, size, MSG_NOSIGNAL) : recv(worker_socket, next, size, 0);
        if (transferred > 0) {
            next += transferred;
            size -= transferred;
        } else {
            is_broken = transferred == 0 || errno != EINTR;
        }
    }
}

static struct { char *bytes; size_t size, capacity; } message;

/* Appends `size` zeroed bytes, padded to a multiple of 8, and returns their address. */
static void *extend_message(size_t size) {
    size_t start = message.size;
    message.size += (size + 7) / 8 * 8;
    if (message.size > message.capacity) {
        message.capacity = 2 * message.size;
        message.bytes = realloc(message.bytes, message.capacity);
        if (!message.bytes) abort();
    }
    return memset(message.bytes + start, 0, message.size - start);
}

static const char *get_characters(const String *text) {
    return text->length <= 12 ? (char *)text + 4 : text->pointer;
}

static size_t get_validity_size(Index row_count) { return (row_count + 63) / 64 * 8; }
static bool is_valid(const uint64_t *validity, Index row) { return !validity || validity[row / 64] >> row % 64 & 1; }

static void encode_column(Handle vector, Index row_count) {
    Handle logical_type = duckdb_vector_get_column_type(vector);
    uint64_t type = duckdb_get_type_id(logical_type);
    uint64_t *validity = duckdb_vector_get_validity(vector);
    duckdb_destroy_logical_type(&logical_type);
    memcpy(extend_message(8), &type, 8);
    void *bits = extend_message(get_validity_size(row_count));
    if (validity) memcpy(bits, validity, get_validity_size(row_count));
    else memset(bits, 0xff, get_validity_size(row_count));
    if (type == BIGINT || type == DOUBLE)
        memcpy(extend_message(8 * row_count), duckdb_vector_get_data(vector), 8 * row_count);
    if (type != VARCHAR) return;

    const String *strings = duckdb_vector_get_data(vector);
    uint64_t *offsets = extend_message(8 * (row_count + 1));
    for (Index row = 0; row < row_count; row++)
        offsets[row + 1] = offsets[row] + (is_valid(validity, row) ? strings[row].length : 0);
    char *text = extend_message(offsets[row_count]);
    for (Index row = 0; row < row_count; row++) {
        if (!is_valid(validity, row)) continue;
        memcpy(text, get_characters(strings + row), strings[row].length);
        text += strings[row].length;
    }
}

/* Sends the vectors of `chunk`, or `text` if `chunk` is NULL. */
static void send_message(const char *name, Handle chunk, const char *text) {
    Header header = {0};
    strncpy(header.name, name, sizeof header.name - 1);
    message.size = 0;
    extend_message(sizeof header);
    if (chunk) {
        header.row_count = duckdb_data_chunk_get_size(chunk);
        header.column_count = duckdb_data_chunk_get_column_count(chunk);
        for (Index column = 0; column < header.column_count; column++)
            encode_column(duckdb_data_chunk_get_vector(chunk, column), header.row_count);
    } else {
        strcpy(extend_message(strlen(text) + 1), text);
    }
    header.size = message.size - sizeof header;
    memcpy(message.bytes, &header, sizeof header);
    transfer_bytes(message.bytes, message.size, true);
}

static Header receive_message(void) {
    Header header = {0};
    transfer_bytes(&header, sizeof header, false);
    message.size = 0;
    if (!is_broken) transfer_bytes(extend_message(header.size), header.size, false);
    return header;
}

static void decode_column(Handle vector, Index row_count) {
    const uint64_t *type = (uint64_t *)message.bytes;
    const uint64_t *validity = type + 1;
    const uint64_t *data = validity + get_validity_size(row_count) / 8;
    if (*type == VARCHAR) {
        const char *text = (const char *)(data + row_count + 1);
        for (Index row = 0; row < row_count; row++)
            duckdb_vector_assign_string_element_len(vector, row, text + data[row], data[row + 1] - data[row]);
    } else {
        memcpy(duckdb_vector_get_data(vector), data, 8 * row_count);
    }
    duckdb_vector_ensure_validity_writable(vector);
    memcpy(duckdb_vector_get_validity(vector), validity, get_validity_size(row_count));
}

/* ---- The second connection, on which the planner lists the catalog ---- */

static Handle catalog_connection;

static void run_catalog_query(const char *sql) {
    Result result = {0};
    bool failed = !catalog_connection || duckdb_query(catalog_connection, sql, &result);
    Handle chunk = failed ? NULL : duckdb_fetch_chunk(result);
    const char *error =
        catalog_connection && failed ? duckdb_result_error(&result) : "The catalog cannot be read.";
    send_message(chunk ? "result" : "error", chunk, error);
    duckdb_destroy_data_chunk(&chunk);
    duckdb_destroy_result(&result);
}

/* ---- The functions ---- */

static void forward_call(Handle info, Handle input, Handle output) {
    pthread_mutex_lock(&socket_mutex);
    send_message(duckdb_scalar_function_get_extra_info(info), input, NULL);
    Header reply = receive_message();
    while (!is_broken && !strcmp(reply.name, "query")) {
        run_catalog_query(message.bytes);
        reply = receive_message();
    }
    if (is_broken)
        duckdb_scalar_function_set_error(info, "duckrt: The Python worker has stopped. Restart duckrt shell.");
    else if (!strcmp(reply.name, "error"))
        duckdb_scalar_function_set_error(info, message.bytes);
    else
        decode_column(output, reply.row_count);
    pthread_mutex_unlock(&socket_mutex);
}

typedef void FunctionBody(Handle info, Handle input, Handle output);

static bool define_function(const char *name, enum Type result, FunctionBody *body, void (*on_destroy)(void *)) {
    Handle function = duckdb_create_scalar_function();
    Handle any = duckdb_create_logical_type(ANY);
    Handle type = duckdb_create_logical_type(result);
    duckdb_scalar_function_set_name(function, name);
    duckdb_scalar_function_set_varargs(function, any);
    duckdb_scalar_function_set_return_type(function, type);
    duckdb_scalar_function_set_special_handling(function);
    if (strcmp(name, "_rt_plan")) duckdb_scalar_function_set_volatile(function); /* only planning is pure */
    duckdb_scalar_function_set_extra_info(function, name, on_destroy);
    duckdb_scalar_function_set_function(function, body);
    bool failed = duckdb_register_scalar_function(catalog_connection, function);
    duckdb_destroy_logical_type(&any);
    duckdb_destroy_logical_type(&type);
    duckdb_destroy_scalar_function(&function);
    return !failed;
}

/* A connection keeps its file open and prevents the checkpoint, so ours must close when the shell's does,
 * at `.open` as at exit.
 * DuckDB has no hook for that. So the shell prepares a statement that calls _rt_hold(), and running
 * _rt_hold() replaces it in the catalog. The statement then has the only reference to the first version,
 * whose destructor runs when the shell's connection ends. */
static void close_catalog_connection(void *unused) { duckdb_disconnect(&catalog_connection); }

static void replace_hold_function(Handle info, Handle input, Handle output) {
    *(int64_t *)duckdb_vector_get_data(output) = define_function("_rt_hold", BIGINT, replace_hold_function, NULL);
}

bool duckrt_init_c_api(Handle info, const Access *access) {
    void *const *table = access->get_api(info, "v1.2.0");
    if (!table) return false;
    const char *socket = getenv("DUCKRT_SOCKET");
    if (!socket || catalog_connection) {
        access->set_error(info, "duckrt: This extension is loaded by `duckrt shell`, and only once.");
        return false;
    }
    memcpy(api, table, sizeof api);
    worker_socket = atoi(socket);
    fcntl(worker_socket, F_SETFD, FD_CLOEXEC); /* or a pager or `.shell` command could keep the worker alive */
#ifdef SO_NOSIGPIPE
    setsockopt(worker_socket, SOL_SOCKET, SO_NOSIGPIPE, &(int){1}, sizeof(int));
#endif
    bool loaded = !duckdb_connect(*access->get_database(info), &catalog_connection) &&
                  define_function("_rt_hold", BIGINT, replace_hold_function, close_catalog_connection) &&
                  define_function("_rt_plan", VARCHAR, forward_call, NULL) &&
                  define_function("_rt_open", BIGINT, forward_call, NULL) &&
                  define_function("_rt_send", BIGINT, forward_call, NULL) &&
                  define_function("_rt_wait", BIGINT, forward_call, NULL) &&
                  define_function("_rt_bigint", BIGINT, forward_call, NULL) &&
                  define_function("_rt_double", DOUBLE, forward_call, NULL) &&
                  define_function("_rt_varchar", VARCHAR, forward_call, NULL);
    if (!loaded) access->set_error(info, "duckrt: The functions could not be registered.");
    return loaded;
}
