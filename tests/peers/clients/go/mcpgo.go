package main

import (
	"context"
	"net/http"
	"strings"

	"github.com/mark3labs/mcp-go/client"
	"github.com/mark3labs/mcp-go/client/transport"
	"github.com/mark3labs/mcp-go/mcp"
)

// The client of mark3labs/mcp-go.
type mcpGo struct{ *client.Client }

// Fills these values into any form.
type user map[string]any

func (answer user) Elicit(context.Context, mcp.ElicitationRequest) (*mcp.ElicitationResult, error) {
	response := mcp.ElicitationResponse{Action: mcp.ElicitationResponseActionAccept, Content: answer}
	return &mcp.ElicitationResult{ElicitationResponse: response}, nil
}

func mcpGoTransport(url string) (transport.Interface, error) {
	web := &http.Client{Transport: bearer{}}
	if run.Transport == "sse" {
		return transport.NewSSE(url, transport.WithHTTPClient(web))
	}
	return transport.NewStreamableHTTP(url, transport.WithHTTPBasicClient(web))
}

func connectMcpGo(ctx context.Context, url string, answer map[string]any) (session, error) {
	way, err := mcpGoTransport(url)
	if err != nil {
		return nil, err
	}
	var options []client.ClientOption
	if answer != nil {
		options = append(options, client.WithElicitationHandler(user(answer)))
	}
	connected := mcpGo{client.NewClient(way, options...)}
	if err := connected.Start(ctx); err != nil {
		return nil, err
	}
	params := mcp.InitializeParams{ClientInfo: mcp.Implementation{Name: "mcp-go", Version: "1.0"}}
	_, err = connected.Initialize(ctx, mcp.InitializeRequest{Params: params})
	return connected, err
}

func (connected mcpGo) tools(ctx context.Context) (names []string, err error) {
	listing, err := connected.ListTools(ctx, mcp.ListToolsRequest{})
	if err != nil {
		return nil, err
	}
	for _, tool := range listing.Tools {
		names = append(names, tool.Name)
	}
	return names, nil
}

func (connected mcpGo) call(ctx context.Context, tool string, arguments any) (string, error) {
	params := mcp.CallToolParams{Name: tool, Arguments: arguments}
	result, err := connected.CallTool(ctx, mcp.CallToolRequest{Params: params})
	if err != nil {
		return "", err
	}
	var texts []string
	for _, block := range result.Content {
		texts = append(texts, mcp.GetTextFromContent(block))
	}
	return strings.Join(texts, "\n"), nil
}
